#!/bin/sh
# Stands in for ssh. The host is a network namespace named after its address, with a host name of
# its own and with its own folder mounted at $DISKS/disk, so that hosts share no run folder.
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "$NAMESPACES$host" unshare --uts --mount sh -c \
    "hostname host-${host##*.} && mount --bind $DISKS/$host $DISKS/disk && $*"
