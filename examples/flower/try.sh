#!/usr/bin/env bash
# A whole Flower federation on this machine's loopback, without TLS, which runs the app once.
# Each argument is a SuperNode's --node-config. The run is written to runs/flower.
set -euo pipefail
app=$(cd "$(dirname "$0")" && pwd)
car='fedrac.env="fedrac.envs.mountain_car:ShiftedMountainCar"'
[ $# -gt 0 ] || set -- "fedrac.site=0 $car fedrac.kwarg.shift=-0.5" "fedrac.site=1 $car fedrac.kwarg.shift=0.5"

# With the SuperLink's flag below, these keep Flower from calling out.
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
FLWR_HOME=$(mktemp -d)
export FLWR_HOME
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$FLWR_HOME"' EXIT

free_port() { python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }
port=$(free_port)
printf '[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:%s"\ninsecure = true\n' \
    $port > "$FLWR_HOME/config.toml"
flower-superlink --insecure --host 127.0.0.1 --port $port \
    --disable-runtime-dependency-installation > superlink.log 2>&1 &
until (: < /dev/tcp/127.0.0.1/$port) 2>/dev/null; do
    kill -0 $! && sleep 0.2 || { cat superlink.log; exit 1; }
done
for node in $(seq $#); do
    flower-supernode --insecure --superlink 127.0.0.1:$port --host 127.0.0.1 --port "$(free_port)" \
        --node-config "${!node}" > "supernode-$node.log" 2>&1 &
done
flwr run "$app" here --stream
