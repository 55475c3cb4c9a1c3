---
- name: Make the folder for signing keys
  ansible.builtin.file:
    path: /etc/ibtestbed/keys
    state: directory
    mode: "0755"

- name: Fetch the signing keys of {{ ibtestbed_packages_repository.name }}
  ansible.builtin.get_url:
    url: "{{ key }}"
    dest: "{{ ibtestbed_packages_key_files[number] }}"
    mode: "0644"
    force: true
  loop: "{{ ibtestbed_packages_repository.signers }}"
  loop_control: {loop_var: key, index_var: number}

- name: Add the repository {{ ibtestbed_packages_repository.name }}
  ansible.builtin.template:
    src: "{{ ansible_facts.os_family }}.j2"
    dest: "{{ folder }}/ibtestbed-{{ ibtestbed_packages_repository.name }}.{{ ending }}"
    mode: "0644"
  vars:
    folder: "{{ '/etc/apt/sources.list.d' if ansible_facts.os_family == 'Debian' else '/etc/yum.repos.d' }}"
    ending: "{{ 'list' if ansible_facts.os_family == 'Debian' else 'repo' }}"
