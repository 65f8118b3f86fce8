#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-only
# make's shell for a build of patched from which base is derived. gcc lists the symbols that each
# kernel object reaches in OBJECT.symbols. The build fails before it can run a host program that was
# compiled from a file whose name is a line of KXLAB_CHANGED_NAMES.
case ${2-} in
*" -nostdinc "*" -c -o "*)
	arguments=${2#* -c -o }
	object=${arguments%% *}
	exec /bin/sh -c "${2%% -c -o *} -fdump-ipa-visibility=$object.symbols -c -o $arguments"
	;;
*" -nostdinc "*) ;;
*" -Wp,-MD,"* | *" -Wp,-MMD,"*)
	/bin/sh "$@" || exit
	dependency_file=${2#* -Wp,-M*D,}
	inputs=$(grep -v '^ */usr/' "${dependency_file%%.d *}.cmd") || exit
	if printf %s "$inputs" | grep -qF -e "$KXLAB_CHANGED_NAMES"; then
		echo "error: a host program reads a changed file" >&2
		exit 1
	fi
	exit 0
	;;
esac
exec /bin/sh "$@"
