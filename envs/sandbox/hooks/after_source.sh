# Sourced after a shell test has sourced a solution. Undoes before_source.sh and preserves the exit status.
_guard_status=$?
unalias exit 2> /dev/null || :
if _guard_is_main_shell; then : >| "$CHECK_GUARD/sourcing"; fi
return "$_guard_status"
