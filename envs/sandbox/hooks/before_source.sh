# Sourced before a shell test sources a solution. Aliases are expanded when a function is parsed, so `exit` stays
# guarded in the solution's functions after after_source.sh has removed the alias.

# A subshell may exit: the test continues.
_guard_is_main_shell() {
    IFS=' ' read -r _guard_pid _guard_rest < /proc/self/stat && [ "$_guard_pid" = "$$" ]
}

_guard_exit() {
    _guard_status=${1:-$?}
    if [ "$_guard_status" = 0 ] && _guard_is_main_shell; then
        echo 1 >| "$CHECK_GUARD/early_exit"
        \exit 1
    fi
    \exit "$_guard_status"
}

if [ -n "${BASH_VERSION-}" ]; then shopt -s expand_aliases; fi
alias exit=_guard_exit
if _guard_is_main_shell; then echo 1 >| "$CHECK_GUARD/sourcing"; fi
