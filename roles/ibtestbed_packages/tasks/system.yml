---
- name: Gather facts
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", distribution, platform]
  when: ansible_facts.distribution is undefined

- name: Refuse a system that is not supported
  ansible.builtin.fail:
    msg: >-
      {{ ansible_facts.distribution }} {{ ansible_facts.distribution_version }} is not supported.
      The roles know {{ ibtestbed_packages_systems | join(', ') }}
  when: ibtestbed_packages_system not in ibtestbed_packages_systems
