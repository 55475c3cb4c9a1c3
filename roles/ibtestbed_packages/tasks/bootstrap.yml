---
# A minimal Debian has no Python, and RHEL 8 has one that is too old for Ansible and for the agent.
- name: Look for Python, and ask who is logged in
  ansible.builtin.raw: >-
    for python in python3 python3.13 python3.12 python3.11 python3.10 python3.9; do
    $python -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null && echo has-python && break; done; id -u
  register: ibtestbed_packages_login
  become: false
  check_mode: false
  changed_when: false

- name: Install Python
  ansible.builtin.raw: >-
    if command -v apt-get; then apt-get -q update; DEBIAN_FRONTEND=noninteractive apt-get -qy install python3;
    else dnf -y install python3.11; fi
  when: "'has-python' not in ibtestbed_packages_login.stdout"
  changed_when: true

- name: Would install Python, without which nothing more can be checked
  ansible.builtin.debug:
    msg: This host has no Python 3.9 or later.
  when: ansible_check_mode and 'has-python' not in ibtestbed_packages_login.stdout
  changed_when: true

- name: Check no further
  ansible.builtin.meta: end_host
  when: ansible_check_mode and 'has-python' not in ibtestbed_packages_login.stdout
