#!/usr/bin/env bash
# two_hosts.sh ARGUMENT...: runs mpirun across two hosts, which are network namespaces joined by a
# virtual cable. They lie inside a user namespace, reach nothing else, and end with this script.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

case ${TWO_HOSTS_ROLE:-} in
  "")
    TWO_HOSTS_ROLE=first exec unshare --map-root-user --net --uts "$0" "$@"
    ;;
  shell) # In place of ssh: HOST COMMAND...
    exec nsenter --target "$SECOND_HOST" --net --uts sh -c "${*:2}"
    ;;
esac

hostname first
unshare --net --uts sh -c 'hostname second && exec sleep 600' &
export SECOND_HOST=$!
trap 'kill $SECOND_HOST' EXIT
on_second() { nsenter --target "$SECOND_HOST" --net --uts "$@"; }
until [[ $(on_second hostname) == second ]]; do sleep 0.01; done

ip link add cable0 type veth peer name cable1 netns "$SECOND_HOST"
ip address add 10.0.0.1/24 dev cable0
on_second ip address add 10.0.0.2/24 dev cable1
for link in lo cable0; do ip link set $link up; done
for link in lo cable1; do on_second ip link set $link up; done

exec 9<"$0" # mpirun splits the path of its remote shell at spaces.
TWO_HOSTS_ROLE=shell mpirun --allow-run-as-root --host 10.0.0.1:2,10.0.0.2:2 --map-by node \
  --bind-to none --mca plm_rsh_agent /proc/$$/fd/9 --mca pml ob1 --mca btl self,tcp \
  --mca mpi_yield_when_idle 1 --mca rtc ^hwloc "$@"
