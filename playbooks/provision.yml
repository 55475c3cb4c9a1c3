---
# A role's tag, and its name in `ibtestbed_skip_roles`, is its name without the prefix.
- name: Provision the lab
  hosts: subnet_managers:compute:monitoring
  gather_facts: false
  become: "{{ ibtestbed_packages_login.stdout_lines | default(['0']) | last != '0' }}"  # Root may have no sudo.
  vars:
    ibtestbed_skipped: "{{ ibtestbed_skip_roles | default([]) }}"
    ibtestbed_on_fabric: "{{ 'compute' in group_names or 'subnet_managers' in group_names }}"
  tasks:
    - name: Prepare the host for Ansible
      ansible.builtin.import_role: {name: ibtestbed_packages, tasks_from: bootstrap}
      tags: always

    - name: Install the RDMA stack
      ansible.builtin.include_role: {name: ibtestbed_rdma, apply: {tags: rdma}}
      when: ibtestbed_on_fabric and 'rdma' not in ibtestbed_skipped
      tags: rdma

    - name: Run OpenSM
      ansible.builtin.include_role: {name: ibtestbed_opensm, apply: {tags: opensm}}
      when: "'subnet_managers' in group_names and 'opensm' not in ibtestbed_skipped"
      tags: opensm

    - name: Configure IPoIB
      ansible.builtin.include_role: {name: ibtestbed_ipoib, apply: {tags: ipoib}}
      when: ibtestbed_on_fabric and 'ipoib' not in ibtestbed_skipped
      tags: ipoib

    - name: Give jobs an address that outlives a port
      ansible.builtin.include_role: {name: ibtestbed_failover, apply: {tags: failover}}
      when: ibtestbed_failover_address is defined and 'failover' not in ibtestbed_skipped
      tags: failover

    - name: Keep the clocks in step
      ansible.builtin.include_role: {name: ibtestbed_clock, apply: {tags: clock}}
      when: "'clock' not in ibtestbed_skipped"
      tags: clock

    - name: Make the workloads' Python environment
      ansible.builtin.include_role: {name: ibtestbed_python, apply: {tags: python}}
      when: "'compute' in group_names and 'python' not in ibtestbed_skipped"
      tags: python

    - name: Run InfluxDB
      ansible.builtin.include_role: {name: ibtestbed_influxdb, apply: {tags: influxdb}}
      when: "'monitoring' in group_names and 'influxdb' not in ibtestbed_skipped"
      tags: influxdb

    - name: Run Grafana
      ansible.builtin.include_role: {name: ibtestbed_grafana, apply: {tags: grafana}}
      when: "'monitoring' in group_names and 'grafana' not in ibtestbed_skipped"
      tags: grafana

    - name: Run the monitor
      ansible.builtin.include_role: {name: ibtestbed_monitor, apply: {tags: monitor}}
      when: ibtestbed_monitor_enabled | default(false) | bool and 'monitor' not in ibtestbed_skipped
      tags: monitor
