# What a reader does between the lines of a page: leaves a server or a worker running, and goes on once it is up.
set -euo pipefail
trap 'echo "failed: $BASH_COMMAND" >&2' ERR
trap 'stop worker; stop server' EXIT

stop() {
    if [ -n "${!1:-}" ]; then
        kill "${!1}"
        wait "${!1}"
        unset "$1"
    fi
}

# await PID COMMAND...
await() {
    until "${@:2}"; do
        kill -0 "$1"
        sleep 0.05
    done
}

has_a_ready_worker() {
    curl --silent "$SLOTWISE_URL/v1/workers" --oauth2-bearer "$(< "$SLOTWISE_DATA_DIR/admin.token")" |
        grep '"READY"' > /dev/null
}

slotwise() {
    case "$1 ${2:-}" in
    "serve "*)
        stop server
        env slotwise "$@" &
        server=$!
        await $server test -e "$SLOTWISE_DATA_DIR/server.json"
        ;;
    "worker join")
        env slotwise "$@" &
        worker=$!
        await $worker has_a_ready_worker
        ;;
    *) env slotwise "$@" ;;
    esac
}

# refused COMMAND...
refused() {
    "$@" 2>&1 && return 1
    [ $? = 2 ]
}
