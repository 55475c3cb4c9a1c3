---
# Installs `ibtestbed_packages_names`, from `ibtestbed_packages_repository` if that is given. Ansible's own modules are
# of no use here: dnf needs the Python 3.6 of RHEL 8, which Ansible no longer runs on, and apt cannot check a bare host.
- name: Check that the system is supported
  ansible.builtin.import_tasks: system.yml

- name: List the packages that are missing
  ansible.builtin.command:
    argv: "{{ [ibtestbed_packages_query[ansible_facts.os_family], ibtestbed_packages_names] | flatten }}"
  register: ibtestbed_packages_listing
  check_mode: false
  changed_when: false
  failed_when: false

- name: Note the packages that are missing
  ansible.builtin.set_fact:
    ibtestbed_packages_missing: "{{ ibtestbed_packages_names | reject('in', present) }}"
  vars:
    present: "{{ ibtestbed_packages_listing.stdout | regex_findall('(?m)^installed (\\S+)$') }}"

- name: Add the repository
  ansible.builtin.include_tasks: repository.yml
  when: ibtestbed_packages_missing | length > 0 and ibtestbed_packages_repository is truthy and not ansible_check_mode

- name: Install {{ ibtestbed_packages_names | join(', ') }}
  ansible.builtin.command:
    argv: "{{ ibtestbed_packages_install[ansible_facts.os_family] + ibtestbed_packages_missing }}"
  environment:
    DEBIAN_FRONTEND: noninteractive
    NEEDRESTART_SUSPEND: "1"  # Ubuntu would restart services that have nothing to do with these packages.
    RUN_FW_UPDATER: "{{ 'yes' if ibtestbed_packages_may_flash else 'no' }}"  # NVIDIA's packages flash as they install.
  when: ibtestbed_packages_missing | length > 0 and not ansible_check_mode
  changed_when: true

- name: Would install {{ ibtestbed_packages_names | join(', ') }}
  ansible.builtin.debug:
    var: ibtestbed_packages_missing
  when: ibtestbed_packages_missing | length > 0 and ansible_check_mode
  changed_when: true
