---
# For a fault that is a process. In shell, since on the twin each start of Python takes a core from the job.
# The processes keep $0 locked, so the id in it is never one that has been used again.
background_file: "{{ site.agent[-1] | dirname }}/background/{{ site.id }}"

# Takes the command. That is run again whenever it ends, since its peer on another host may not be there yet.
# Whatever happens to the agent, it is killed a little after its time.
background_start:
  - sh
  - -ec
  - >-
    umask 077; mkdir -p "${0%/*}"; exec 9>>"$0"; flock -w 1 9 || exit 0; limit=$1; shift; rm -f "$0.log"; cd /;
    setsid timeout --signal=KILL "$limit" sh -c 'while :; do "$@" >"$0" 2>&1; sleep 0.1; done' "$0.log" "$@" >/dev/null 2>&1 &
    echo $! >"$0"
  - "{{ background_file }}"
  - "{{ site.duration_s + 30 }}"

# May take a command that tidies up.
background_stop:
  - sh
  - -ec
  - >-
    if [ -e "$0" ] && ! flock -sn "$0" true; then read -r id <"$0"; kill -s KILL -- "$id" "-$id" || true; flock -sw 4 "$0" true; fi;
    "$@"
  - "{{ background_file }}"

background_show:
  - sh
  - -c
  - >-
    if [ ! -e "$0" ] || flock -sn "$0" true; then echo absent; else echo running; tail -c 4000 "$0.log" 2>/dev/null; fi; true
  - "{{ background_file }}"
