---
# In /var/tmp, another user could have made the folder first, with a program of theirs in it.
ibtestbed_agent_is_ours: >-
  { [ -O "$1" ] && [ ! -L "$1" ] || { echo "$1 is someone else's; set ibtestbed_folder" >&2; exit 1; }; }
