# shellcheck shell=bash
# Bash completion for vmm. Commands, flags and choices come from --help, so they are never stale.

# Quotes each line of the input that begins with $1, for the shell that will read it again.
_vmm_offer() {
    local line
    while IFS= read -r line; do
        if [[ $line == "$1"* ]]; then
            printf -v line %q "$line"
            COMPREPLY+=("$line")
        fi
    done
}

_vmm_names() {
    # The first column is as wide as its heading.
    "$1" list 2>/dev/null |
        awk 'NR == 1 { width = index($0, "STATE") - 1; next }
             { name = substr($0, 1, width); sub(/ +$/, "", name); print name }'
}

_vmm() {
    local vmm=${1/#\~\//$HOME/} current=$2 previous=$3 command=${COMP_WORDS[1]} help value word
    COMPREPLY=()

    if [[ $COMP_CWORD == 1 && $current != -* || $COMP_CWORD == 2 && $command == help ]]; then
        _vmm_offer "$current" < <("$vmm" --help | sed -n 's/^  \([a-z][a-z]*\) .*/\1/p')
        return
    fi
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ $word != -- ]] || return 0
    done

    [[ $command != -* ]] || command=firecracker
    help=$("$vmm" help "$command" 2>/dev/null) || return 0
    [[ $previous != = ]] || previous=${COMP_WORDS[COMP_CWORD - 2]}
    if [[ $previous =~ ^-[a-z-]+$ ]]; then
        value=$(sed -En "s/^  ($previous, --[a-z-]+|(-., )?$previous) ([^ ]+).*/\3/p" <<<"$help")
    else
        value=
    fi

    # Where nothing is offered, the shell offers files.
    if [[ $value == *'|'* && $value != *=* ]]; then
        _vmm_offer "$current" <<<"${value//|/$'\n'}"
    elif [[ $value == WORKLOAD ]]; then
        _vmm_offer "$current" < <(printf '%s\n' hello idle echo memory)
    elif [[ $value == BASELINE && $current == x86* ]]; then
        _vmm_offer "$current" < <(printf '%s\n' x86-64-{v2,v3,c3,t2})
    elif [[ $value ]]; then
        return
    elif [[ $current == -* ]]; then
        _vmm_offer "$current" < <(sed -En 's/^  (-., )?(--[a-z-]+).*/\2/p' <<<"$help" && echo --help)
    elif [[ $COMP_CWORD == 2 && $help =~ ^"Usage: vmm $command "\[?VM ]]; then
        _vmm_offer "${current//\\/}" < <(_vmm_names "$vmm")
    fi
}

complete -o default -F _vmm vmm
