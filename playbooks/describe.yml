---
- name: Read the inventory
  hosts: "{{ ibtestbed_describe.hosts | default([]) }}"
  gather_facts: false
  tasks:
    - name: Describe the host
      ibtestbed_describe:
        file: "{{ ibtestbed_describe.file }}"
        settings: "{{ ibtestbed_describe.settings }}"
        vaults: "{{ ibtestbed_describe.vaults }}"
