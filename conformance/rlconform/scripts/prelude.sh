# bash reads this before a launch script, and before each script that that one starts. A program that is not one of the
# harmless utilities on the PATH is recorded in place of being run.

exec {RLCONFORM_TRACE}>/dev/null
BASH_XTRACEFD=$RLCONFORM_TRACE
unset RLCONFORM_BUSY
enable -n kill
ulimit -f 250000

# KIND WORD...: one file, with the environment, an empty field, the kind, the working directory and the words.
_rlconform_record() {
    local RLCONFORM_BUSY=1 file=$RLCONFORM_CALLS/${EPOCHREALTIME-}-$BASHPID-$RANDOM
    [[ $RLCONFORM_CALLS ]] || return 0
    { "$RLCONFORM_PATH/env" -0; printf '%s\0' "" "$1" "$PWD" "${@:2}"; } >"$file"
}

# PROGRAM ARGUMENT...: in a subshell. A wrapper such as srun may be given a shell, a script or a whole command line.
_rlconform_stand_in() (
    RLCONFORM_BUSY=1
    set +eu
    name=${1##*/} words=("$@")
    [[ $* == *"import torch_npu"* ]] && exit "$RLCONFORM_NO_NPU"
    [[ $name != env && " $RLCONFORM_HARMLESS " == *" $name "* ]] && exec "$RLCONFORM_PATH/$name" "${@:2}"
    [[ -f $1 && $1 != "$RLCONFORM_PATH"/* && $(head -c 64 "$1" | head -n 1 | tr -d '\0') =~ ^#!.*[/\ ](ba|z|da)?sh ]] && exec bash "$@"
    [[ " $RLCONFORM_WRAPPERS " == *" $name "* || $name == *.sh ]] && wraps=1 || wraps=
    while (($#)) && [[ $wraps ]]; do
        case $1 in
        bash | sh | */bash | */sh) [[ $2 ]] && exec bash "${@:2}" ;;
        *python*\ * | *torchrun\ *) [[ $1 == -* && $1 != --wrap=* ]] || exec bash -c "${*#--wrap=}" ;;
        python* | */python* | -m) break ;;
        *.sh) [[ -f $1 ]] && exec bash "$@" ;;
        [A-Z]*=*) export "$1" ;;
        esac
        shift
    done
    (($#)) || [[ $name != sbatch && $name != ssh ]] || [[ /dev/stdin -ef /dev/null ]] || exec bash -s
    [[ -p /dev/stdout ]] && kind=read || kind=call
    _rlconform_record "$kind" "${words[@]}"
)

command_not_found_handle() { _rlconform_stand_in "$@"; }
sh() { bash "$@"; }
env() { _rlconform_stand_in env "$@"; }

# On the job's own hosts, these would succeed.
ulimit() { :; }
mkdir() { command mkdir "$@" 2>/dev/null || :; }
tee() { command tee "$@" 2>/dev/null || :; }
cd() { builtin cd "$@" 2>/dev/null || _rlconform_record absent "${@: -1}"; }

_rlconform_source() {
    unset -f source .
    if [[ -f $RLCONFORM_FOLDER/$1 ]]; then builtin source "$RLCONFORM_FOLDER/$1" "${@:2}"; else _rlconform_record absent "$1"; fi
}

# Prints what has to happen before the command in RLCONFORM_BUSY. It runs in a subshell, with the script's arguments.
_rlconform_plan() {
    set +eu
    # A secret need not be exported to reach a command line.
    local _name _secret='TOKEN|KEY|SECRET|PASS|AUTH|CRED|_PAT'
    [[ $RLCONFORM_CALLS && ${RLCONFORM_BUSY^^} =~ $_secret ]] && while read -r _name; do
        [[ $_name != _* && ${_name^^} =~ $_secret ]] && printf '%s\0' "$_name=${!_name}"
    done < <(compgen -v) >>"${RLCONFORM_CALLS%/*}/variables"
    export RLCONFORM_CALLS=
    local _rest=${RLCONFORM_BUSY#exec } _before _word _words=() _target=()
    local _pattern='^[[:space:]]*(([^[:space:]"'\''\\]|\\.|"([^"\\]|\\.)*"|'\''[^'\'']*'\'')+)'
    while ((${#_words[@]} < 2)) && [[ $_rest =~ $_pattern ]]; do
        _before=${RLCONFORM_BUSY%"$_rest"} _word=${BASH_REMATCH[1]} _rest=${_rest:${#BASH_REMATCH[0]}}
        [[ ! $_words && $_word =~ ^[[:alpha:]_][[:alnum:]_]*\+?= ]] || eval "_words+=($_word)" || break
        [[ ! $_words || $_words == source || $_words == . ]] || break
    done
    if [[ $_words == source || $_words == . ]]; then
        [[ -e ${_words[1]} ]] || echo "$_words() { _rlconform_source \"\$@\"; }"
    elif [[ $_words =~ ^[[:alnum:]_.+@~-]*/[[:alnum:]_./+@~-]+$ ]]; then
        echo "function $_words { _rlconform_stand_in $_words \"\$@\"; }"
    elif [[ $_words == */* && $_word != [\(\[]* ]] && (eval "_parses() { $_before :; }"); then
        # No function can have that name.
        echo "${_before#exec } _rlconform_stand_in $_word $_rest"
        [[ $RLCONFORM_BUSY == exec\ * ]] && echo exit || echo _rlconform_skip=1
        return
    fi
    if [[ $_words && $RLCONFORM_BUSY == exec\ [!-\<\>0-9{]* ]]; then
        echo "${RLCONFORM_BUSY#exec }; exit"
    elif [[ $_words && $RLCONFORM_BUSY =~ \ ([12\&]?\>\>?\ )([^\ ]+)(\ 2\>\&1)?$ ]]; then
        # A log that cannot be written here would hide the launch.
        local _command=${RLCONFORM_BUSY%"$BASH_REMATCH"}
        eval "_target=(${BASH_REMATCH[2]})" && ! : >>"$_target" && echo "$_command >/dev/null || :"
    fi
}

# A loop that waits for a file or a cluster would never end. After many rounds each of its tests succeeds once, and if
# it still goes on, it is left.
declare -A _rlconform_rounds _rlconform_tests
_rlconform_wait() {
    if [[ $RLCONFORM_BUSY == sleep\ * ]]; then
        _rlconform_round=$((${_rlconform_rounds[$1]-0} + 1))
        _rlconform_rounds[$1]=$((_rlconform_round % 62))
        ((_rlconform_round != 59)) || _rlconform_tests=()
        ((_rlconform_round != 62)) || _rlconform_leave=1
    elif ((${_rlconform_round-0} == 59)); then
        _rlconform_tests[$1]=1
    elif ((${_rlconform_round-0} == 60)) && [[ ${_rlconform_tests[$1]-} ]]; then
        _rlconform_tests[$1]= _rlconform_skip=1
    fi
}

# A program that is named by its path, and a file that is sourced, are known only just before the command runs. With
# extdebug, bash skips the command if this fails.
_rlconform_before() {
    [[ ${RLCONFORM_BUSY-} ]] && return 0
    local RLCONFORM_BUSY=$BASH_COMMAND _rlconform_skip=
    PATH=$RLCONFORM_PATH
    [[ ${_rlconform_skipped-} ]] && shopt -u extdebug && set -T
    case $RLCONFORM_BUSY in
    _rlconform_* | builtin\ *) ;;
    sleep\ * | \[* | \(\(* | test\ * | grep\ *) _rlconform_wait "${BASH_LINENO[0]} $RLCONFORM_BUSY" ;;
    *[/\$]* | source\ * | .\ * | exec\ *) eval "$(_rlconform_plan "$@" 2>/dev/null)" ;;
    esac
    _rlconform_skipped=$_rlconform_skip
    [[ $_rlconform_skip ]] && shopt -s extdebug && return 1
    return 0
}

set -T
trap '_rlconform_before "$@" && if [[ ${_rlconform_leave-} ]]; then _rlconform_leave=; break; fi' DEBUG
