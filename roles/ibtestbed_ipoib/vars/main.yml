---
# The vm lab's stand-ins for IPoIB interfaces are Ethernet.
ibtestbed_ipoib_present: >-
  {{ ibtestbed_ipoib_links.stdout | from_json | selectattr('link_type', 'defined') | selectattr('link_type', '==', 'infiniband')
  | map(attribute='ifname') | reject('contains', '.') | sort + (['ib0', 'ib1'] if ibtestbed_lab | default('') == 'vm' else []) }}

# Each is the arguments of one call of the script, for `interface` and then for its children.
ibtestbed_ipoib_calls: >-
  {%- set calls = [] -%}
  {%- for each in [interface] + interface.children | default([]) -%}
  {%- set pkey = '%04x' % (each.pkey | int(base=0) % 32768 + 32768) if each.pkey is defined else '-' -%}
  {%- set _ = calls.append([ibtestbed_ipoib_name, pkey, each.address | default('-'), each.mode | default('-'),
  each.mtu | default('-') | string]) -%}
  {%- endfor -%}
  {{ calls }}
ibtestbed_ipoib_name: "{{ interface.name | default(ibtestbed_ipoib_present[number] | default('')) }}"
