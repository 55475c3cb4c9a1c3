---
ibtestbed_grafana_secret: "{{ ibtestbed_grafana_password | string | trim }}"
ibtestbed_grafana_makers:
  Debian: {url: "https://apt.grafana.com", signers: ["https://apt.grafana.com/gpg-full.key"]}
  RedHat: {url: "https://rpm.grafana.com", signers: ["https://rpm.grafana.com/gpg.key"]}
ibtestbed_grafana_repository:
  name: grafana
  url: "{{ ibtestbed_grafana_url or ibtestbed_grafana_makers[ansible_facts.os_family].url }}"
  suite: stable main
  signers: "{{ ibtestbed_grafana_keys or ibtestbed_grafana_makers[ansible_facts.os_family].signers }}"
