#!/bin/bash
# Starts a Slurm of two nodes in the working folder, and stays. Run it in new network, mount and
# process namespaces, so that it listens to no one else and ends with this process.
set -euo pipefail

ip link set lo up
ip address add 10.77.0.1/32 dev lo
printf '127.0.0.1 localhost %s\n10.77.0.1 node1 node2\n' "$(hostname)" >hosts
mount --bind hosts /etc/hosts

mungekey --create --keyfile munge.key
munged --force --socket "$PWD/munge.socket" --key-file munge.key --log-file "$PWD/munge.log" \
    --pid-file "$PWD/munge.pid" --seed-file "$PWD/munge.seed"

mkdir state
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/%n.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/%n.log
ProctrackType=proctrack/pgid
MpiDefault=none
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node1 Port=7001 RealMemory=1000
NodeName=node2 Port=7002 RealMemory=1000
PartitionName=all Nodes=node[1-2] Default=YES
END
slurmctld
slurmd -N node1
slurmd -N node2
touch started
sleep infinity
