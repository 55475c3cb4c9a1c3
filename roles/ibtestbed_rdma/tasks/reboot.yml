---
- name: Refuse to reboot unasked
  ansible.builtin.fail:
    msg: "{{ ibtestbed_rdma_why }}. Reboot {{ inventory_hostname }} and provision again, or set ibtestbed_rdma_reboot to true"
  when: not ibtestbed_rdma_reboot | bool

- name: Reboot
  ansible.builtin.reboot:
    reboot_timeout: 1200

- name: Gather facts after the reboot
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", distribution, platform]
