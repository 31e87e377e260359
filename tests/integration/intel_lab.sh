# shellcheck shell=dash
# What test_intel.py runs in the Intel lab. Each monitor has a name; NAME.in is its console's input.
set -eu
export XDG_RUNTIME_DIR=/run

finish() {
    [ $? = 0 ] || tail -n 12 ./*.out
}
trap finish EXIT

# start NAME VERB ARGUMENT...
start() {
    local name=$1
    shift
    mkfifo "$name.in"
    : >"$name.out"
    (
        status=0
        vmm "$@" --name "$name" <>"$name.in" >"$name.out" 2>&1 || status=$?
        echo $status >"$name.status"
    ) &
}

# await NAME PATTERN [COUNT]: waits for that many lines of output to match.
await() {
    local tries=600
    until [ "$(grep -c "$2" "$1.out")" -ge "${3:-1}" ]; do
        tries=$((tries - 1))
        if [ -e "$1.status" ] || [ $tries = 0 ]; then
            echo "$1 never said '$2'"
            return 1
        fi
        sleep 0.2
    done
}

ended() {
    until [ -s "$1.status" ]; do sleep 0.1; done
    [ "$(cat "$1.status")" = 0 ]
}

# report NAME: has the guest check its memory, and prints its answer and the monitor's figures.
report() {
    local pattern='^verify .* us=' before
    before=$(grep -c "$pattern" "$1.out") || true
    echo v >"$1.in"
    await "$1" "$pattern" $((before + 1))
    echo "answer $1 $(grep "$pattern" "$1.out" | tail -n 1)"
    echo "stats $1 $(vmm stats "$1" --json | tr -d ' \n')"
}

# tour GUEST BANDWIDTH ARGUMENT...: each monitor takes the guest over from the one before.
tour() {
    local guest=$1 bandwidth=$2 now=$1-booted next faults mover
    shift 2
    start "$now" run "$@"
    await "$now" '^ready'
    report "$now"
    for faults in per-vcpu exit; do
        next=$guest-restored-$faults
        vmm snapshot "$now" "$next.snapshot"
        vmm stop "$now"
        ended "$now"
        start "$next" restore "$next.snapshot" --faults $faults --no-prefetch
        report "$next"

        now=$next next=$guest-moved-$faults
        start "$next" receive "unix:$next.socket" --faults $faults
        await "$next" 'listening on'
        # The limit leaves the guest's pages for it to ask for.
        vmm migrate "$now" "unix:$next.socket" --mode postcopy --bandwidth "$bandwidth" \
            >migrate.out 2>&1 &
        mover=$!
        report "$next"
        wait $mover
        cat migrate.out
        report "$next"
        ended "$now"
        rm ./*.snapshot
        now=$next
    done
    vmm stop "$now"
    ended "$now"
}

echo "host $(grep -m1 -o GenuineIntel /proc/cpuinfo) ept=$(cat /sys/module/kvm_intel/parameters/ept)"
tour bare 4M --cpus 2 --memory 8M --builtin memory,pattern=random,rest=200ms
tour linux 20M --memory 160M --kernel /guest/kernel --initrd /guest/initrd \
    --cmdline "$(cat /guest/cmdline)"
