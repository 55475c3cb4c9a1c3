---
argument_specs:
  main:
    short_description: Make the workloads' Python environment. README.md explains each variable.
    options:
      ibtestbed_python_folder: {type: str}
      ibtestbed_python_device: {type: str, choices: [cpu, cuda]}
      ibtestbed_python_packages: {type: list, elements: str}
      ibtestbed_python_index: {type: str}
      ibtestbed_python_wheels: {type: str}
