"""The user's own hosts, from an Ansible inventory, over SSH."""
