---
# The twin's hosts share one file system, and have no systemd.
ibtestbed_failover_folder: "{{ ibtestbed_failover_twin_folder | default('/var/lib/ibtestbed-failover') }}"
ibtestbed_failover_is_service: "{{ ibtestbed_failover_twin_folder is undefined }}"
ibtestbed_failover_command: ["{{ ansible_facts.python.executable }}", -IS, "{{ ibtestbed_failover_folder }}/failover.py"]

# From the inventory alone, so that one host can be provisioned without the others.
ibtestbed_failover_hosts: >-
  {%- set hosts = {} -%}
  {%- for name in groups.all if hostvars[name].ibtestbed_failover_address is defined -%}
  {%- set ipoib = hostvars[name].ibtestbed_ipoib_interfaces | default([]) | selectattr('address', 'defined') -%}
  {%- set ports = hostvars[name].ibtestbed_failover_ports | default((ipoib | map(attribute='address') | list)[:2]) -%}
  {%- set _ = hosts.update({name: {'address': hostvars[name].ibtestbed_failover_address | string | trim | regex_replace('/32$', ''),
  'ports': ports | map('string') | map('trim') | map('regex_replace', '/[0-9]+$', '') | list}}) -%}
  {%- endfor -%}
  {{ hosts }}
ibtestbed_failover_addresses: "{{ ibtestbed_failover_hosts.values() | map(attribute='address') | list }}"
ibtestbed_failover_ipv4: '[0-9]{1,3}(\.[0-9]{1,3}){3}'

ibtestbed_failover_state: "{{ ibtestbed_failover_status.stdout | from_json }}"
ibtestbed_failover_is_sound: >-
  {{ ibtestbed_failover_state is truthy and ibtestbed_failover_state.peers | dict2items | selectattr('key', 'in', ansible_play_hosts)
  | map(attribute='value.sound') | map('length') | select('<', 2) | length == 0 }}
