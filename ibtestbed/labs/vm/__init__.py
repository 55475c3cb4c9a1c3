"""QEMU guests with systemd, sshd and Soft-RoCE. To the rest of the product they are a cluster, reached over SSH."""
