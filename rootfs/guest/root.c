// SPDX-License-Identifier: GPL-2.0-only
/* The mounts, directories and links that programs expect, and that no kernel or image creates. */
#include <sys/mount.h>
#include <sys/stat.h>

#include "guest.h"

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

static void mount_file_systems(void)
{
	static const char *const mounts[][2] = {
		{ "devtmpfs", "/dev" },	 { "proc", "/proc" },
		{ "sysfs", "/sys" },	 { "devpts", "/dev/pts" },
		{ "tmpfs", "/dev/shm" }, { "debugfs", "/sys/kernel/debug" },
	};

	/* The lean kernel lacks some of these. A test that requires one reports the error. */
	for (size_t i = 0; i < ARRAY_SIZE(mounts); i++) {
		mkdir(mounts[i][1], 0755);
		mount(mounts[i][0], mounts[i][1], mounts[i][0], 0, NULL);
	}
}

/* An entry that the root already has is left as it is. */
static void create_directories(void)
{
	static const char *const private_directories[] = { "/run",	 "/var",     "/var/cache",
							   "/var/lib", "/var/log", "/var/spool" };
	static const char *const shared_directories[] = { "/tmp", "/run/lock", "/var/tmp" };
	mode_t previous_mask = umask(0);

	for (size_t i = 0; i < ARRAY_SIZE(private_directories); i++)
		mkdir(private_directories[i], 0755);
	for (size_t i = 0; i < ARRAY_SIZE(shared_directories); i++)
		mkdir(shared_directories[i], 01777);
	umask(previous_mask);
}

static void create_link(const char *target, const char *path)
{
	if (symlink(target, path) && errno != EEXIST)
		fprintf(stderr, "cannot create %s: %s\n", path, strerror(errno));
}

void prepare_root(void)
{
	static const char *const descriptor_links[][2] = {
		{ "/proc/self/fd", "/dev/fd" },
		{ "/proc/self/fd/0", "/dev/stdin" },
		{ "/proc/self/fd/1", "/dev/stdout" },
		{ "/proc/self/fd/2", "/dev/stderr" },
	};

	/* Under virtme-ng, its init has mounted them. */
	if (access("/proc/self/fd", F_OK))
		mount_file_systems();
	create_directories();
	create_link("/run", "/var/run");
	create_link("/run/lock", "/var/lock");
	/* virtme-ng links /dev/stdout and /dev/stderr to ports, which bypass a step's output. */
	for (size_t i = 0; i < ARRAY_SIZE(descriptor_links); i++) {
		unlink(descriptor_links[i][1]);
		create_link(descriptor_links[i][0], descriptor_links[i][1]);
	}
}
