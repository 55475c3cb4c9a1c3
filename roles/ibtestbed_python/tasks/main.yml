---
- name: Install Python
  ansible.builtin.include_role:
    name: ibtestbed_packages
  vars:
    ibtestbed_packages_names: "{{ ibtestbed_python_system[ansible_facts.os_family].packages }}"

- name: Make the environment
  ansible.builtin.command:
    argv: "{{ ibtestbed_python_readable + [program, '-m', 'venv', ibtestbed_python_folder] }}"
    creates: "{{ ibtestbed_python_folder }}/bin/pip"
  vars:
    program: "{{ ibtestbed_python_system[ansible_facts.os_family].program }}"

# With nowhere to fetch from, pip can only succeed by finding that nothing is lacking.
- name: Ask whether the packages are there
  ansible.builtin.command:
    argv: "{{ ibtestbed_python_pip + ['--isolated', 'install', '--no-index'] + ibtestbed_python_packages }}"
  environment:
    PIP_CONFIG_FILE: /dev/null
  register: ibtestbed_python_present
  check_mode: false
  changed_when: ansible_check_mode and ibtestbed_python_present.rc != 0
  failed_when: false

- name: Install the packages
  when: ibtestbed_python_present.rc != 0 and not ansible_check_mode
  block:
    - name: Copy the wheels
      ansible.builtin.copy:
        src: "{{ ibtestbed_python_wheels }}/"
        dest: "{{ ibtestbed_python_folder }}/wheels/"
        mode: "0644"
      when: ibtestbed_python_wheels != ''

    - name: Install {{ ibtestbed_python_packages | join(', ') }}
      ansible.builtin.command:
        argv: >-
          {{ ibtestbed_python_readable + ibtestbed_python_pip + ['install', '--no-cache-dir']
          + ibtestbed_python_sources + ibtestbed_python_packages }}
      changed_when: true

    - name: Remove the wheels
      ansible.builtin.file:
        path: "{{ ibtestbed_python_folder }}/wheels"
        state: absent
      when: ibtestbed_python_wheels != ''

# pyverbs is not on PyPI, and must match the system's rdma-core.
- name: Look for the system's pyverbs
  ansible.builtin.stat:
    path: "{{ ibtestbed_python_pyverbs }}"
  register: ibtestbed_python_found

- name: Find the environment's packages
  ansible.builtin.find:
    paths: "{{ ibtestbed_python_folder }}/lib"
    file_type: directory
  register: ibtestbed_python_libraries
  when: ibtestbed_python_found.stat.exists

- name: Link pyverbs into the environment
  ansible.builtin.file:
    src: "{{ ibtestbed_python_pyverbs }}"
    dest: "{{ item }}/site-packages/pyverbs"
    state: link
  loop: "{{ ibtestbed_python_libraries.files | default([]) | map(attribute='path') | list }}"

- name: Check that PyTorch can use the GPUs
  when: ibtestbed_python_device == 'cuda' and not ansible_check_mode
  block:
    - name: Ask PyTorch for its CUDA version, and whether that works here
      ansible.builtin.command:
        argv:
          - "{{ ibtestbed_python_folder }}/bin/python"
          - -c
          - import torch; print(torch.version.cuda, torch.cuda.is_available(), sep="\n")
      register: ibtestbed_python_cuda
      changed_when: false

    - name: Refuse a CPU build
      ansible.builtin.fail:
        msg: The PyTorch in {{ ibtestbed_python_folder }} is a CPU build. Remove that folder, and provision from CUDA wheels
      when: ibtestbed_python_cuda.stdout_lines[0] == 'None'

    - name: Refuse a build that the driver cannot run
      ansible.builtin.fail:
        msg: >-
          The PyTorch in {{ ibtestbed_python_folder }} is built for CUDA {{ ibtestbed_python_cuda.stdout_lines[0] }}, and can use no GPU here.
          Upgrade the driver, or remove that folder and provision from wheels for an older CUDA. {{ ibtestbed_python_cuda.stderr | truncate(400) }}
      when: ibtestbed_python_cuda.stdout_lines[1] != 'True'
