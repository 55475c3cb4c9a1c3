---
ibtestbed_opensm_hosts: "{{ groups.subnet_managers | default([]) or ansible_play_hosts_all }}"
ibtestbed_opensm_key: "{{ ibtestbed_m_key | default('') | string | trim }}"

ibtestbed_opensm_candidates: >-
  {{ ibtestbed_rdma_ports | selectattr('guid', '==', '0x%016x' % ibtestbed_opensm_port_guid | int(base=0))
  if ibtestbed_opensm_port_guid else ibtestbed_rdma_ports | selectattr('has_link') }}
ibtestbed_opensm_port: "{{ ibtestbed_opensm_candidates | first }}"
ibtestbed_opensm_unit: ibtestbed-opensm@{{ ibtestbed_opensm_port.guid }}.service
ibtestbed_opensm_folder: /etc/ibtestbed/opensm/{{ ibtestbed_opensm_port.guid }}

# The key goes in on stdin, as a configuration file, since any user can read a command line.
ibtestbed_opensm_sminfo: [sminfo, -z, /dev/stdin, -C, "{{ ibtestbed_opensm_port.device }}", -P, "{{ ibtestbed_opensm_port.number }}"]
ibtestbed_opensm_sminfo_input: m_key={{ ibtestbed_opensm_key or 0 }}
