---
- name: Would install {{ ibtestbed_rdma_location }}
  ansible.builtin.debug:
    var: ibtestbed_rdma_installer_flags
  when: ansible_check_mode
  changed_when: true

- name: Install MLNX_OFED
  when: not ansible_check_mode
  block:
    - name: Make a folder for the tarball
      ansible.builtin.tempfile:
        path: /var/tmp
        state: directory
      register: ibtestbed_rdma_folder

    - name: Fetch the tarball, and check it
      ansible.builtin.get_url:
        url: "{{ ibtestbed_rdma_location }}"
        dest: "{{ ibtestbed_rdma_folder.path }}/ofed.tgz"
        checksum: sha256:{{ ibtestbed_rdma_checksum | replace('sha256:', '') }}
        mode: "0600"

    - name: Run mlnxofedinstall
      ansible.builtin.command:
        argv: "{{ ['sh', '-c', script, 'sh'] + ibtestbed_rdma_installer_flags }}"
        chdir: "{{ ibtestbed_rdma_folder.path }}"
      vars:
        script: exec 2>&1; tar --extract --no-same-owner --file=ofed.tgz && cd ./*/ && exec ./mlnxofedinstall "$@"
      register: ibtestbed_rdma_installer
      changed_when: true
      failed_when: false

    - name: Explain the installer's failure
      ansible.builtin.fail:
        msg: >-
          mlnxofedinstall exited {{ ibtestbed_rdma_installer.rc }}:
          {{ ibtestbed_rdma_installer_failures[ibtestbed_rdma_installer.rc] | default('it failed') }}.
          It said: {{ ibtestbed_rdma_installer.stdout_lines[-5:] | join(' ') }}
      when: ibtestbed_rdma_installer.rc != 0
  always:
    - name: Remove the tarball
      ansible.builtin.file:
        path: "{{ ibtestbed_rdma_folder.path }}"
        state: absent
      when: ibtestbed_rdma_folder.path is defined
