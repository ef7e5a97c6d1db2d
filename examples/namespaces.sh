#!/usr/bin/env bash
# A coordinator and three sites, each in a network namespace of its own. A site has one cable, to
# the coordinator, and no route to another site. Site 2's cable is pulled for a moment in mid-run.
#
# Needs Linux, iproute2, root, and `fedrac` on the PATH:  sudo env "PATH=$PATH" examples/namespaces.sh
set -euo pipefail

work=$(mktemp -d)
hub="fedrac-$$-hub"
address=10.77.0.1
shifts=(-0.5 0.0 0.5)
spaces=()
pids=()

clean_up() {
    kill "${pids[@]}" 2>/dev/null || true
    for space in "${spaces[@]}"; do ip netns delete "$space"; done
}
trap clean_up EXIT

add_space() {
    ip netns add "$1"
    spaces+=("$1")
    ip -n "$1" link set lo up
}

until_coordinator() {  # until it has done what the arguments test for
    until "$@"; do
        kill -0 "${pids[0]}"
        sleep 0.1
    done
}

add_space "$hub"
ip -n "$hub" address add "$address/32" dev lo
for site in 0 1 2; do
    space="fedrac-$$-site$site"
    add_space "$space"
    ip -n "$hub" link add "cable$site" type veth peer name cable netns "$space"
    ip -n "$hub" address add "10.77.1$site.1/24" dev "cable$site"
    ip -n "$hub" link set "cable$site" up
    ip -n "$space" address add "10.77.1$site.2/24" dev cable
    ip -n "$space" link set cable up
    ip -n "$space" route add "$address" via "10.77.1$site.1"
done

ip netns exec "$hub" fedrac serve mountain-cars --out "$work/run" --host "$address" --port 8443 \
    --set population.clients=3 --set federation.rounds=30 --set sites.wait=300 &
pids+=($!)
until_coordinator test -e "$work/run/sites/roster.json"

for site in 0 1 2; do
    mkdir "$work/site$site"
    mv "$work/run/invites/$site.toml" "$work/site$site/invite.toml"
    (
        cd "$work/site$site"
        exec ip netns exec "fedrac-$$-site$site" fedrac join invite.toml \
            --env fedrac.envs.mountain_car:ShiftedMountainCar --kwarg "shift=${shifts[site]}" \
            >log 2>&1
    ) &
    pids+=($!)
done

until_coordinator test -s "$work/run/metrics.jsonl"
echo "Pulling site 2's cable for three seconds"
ip -n "$hub" link set cable2 down
sleep 3
ip -n "$hub" link set cable2 up

for pid in "${pids[@]}"; do wait "$pid"; done
for site in 0 1 2; do
    cmp "$work/run/policy.safetensors" "$work/site$site/policy.safetensors"
    echo "Site $site has the final policy: $work/site$site"
done
