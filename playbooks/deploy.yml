---
- name: Deploy the agent and the workloads
  hosts: "{{ ibtestbed_deploy_hosts | default('all') }}"
  gather_facts: false
  roles:
    - ibtestbed_agent
