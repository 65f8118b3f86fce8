#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-only
# make's shell when only some linked objects are out of date. It descends only into the directories
# in KXLAB_DIRECTORIES, and caches the results of kbuild's compiler probes in KXLAB_PROBE_CACHE.
case ${2-} in
*" obj="*need-builtin=1* | *" obj="*need-modorder=1*)
	directory=${2#* obj=}
	directory=${directory#./}
	case " $KXLAB_DIRECTORIES " in
	*" ${directory%% *} "*) ;;
	*) exit 0 ;;
	esac
	;;
"set -e;"*TMP=*"then echo"*)
	checksum=$(printf %s "$2" | sha1sum)
	result_file=$KXLAB_PROBE_CACHE/${checksum%% *}
	if [ ! -e "$result_file" ]; then
		/bin/sh "$@" >"$result_file.$$" && mv "$result_file.$$" "$result_file" || exit
	fi
	exec cat "$result_file"
	;;
esac
exec "${KXLAB_NEXT_SHELL:-/bin/sh}" "$@"
