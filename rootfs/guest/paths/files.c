// SPDX-License-Identifier: GPL-2.0-only
/* Path lookup, descriptors, and reads and writes that the page cache satisfies. */
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "path.h"

PATH(path_open, "open")
{
	create_file("file", 0);
	while (next_sample())
		close(MEASURE(open("file", O_RDONLY)));
}

PATH(path_close, "close")
{
	create_file("file", 0);
	while (next_sample()) {
		int fd = (int)TRY(open("file", O_RDONLY));

		MEASURE(close(fd));
	}
}

PATH(path_stat, "stat")
{
	struct stat status;

	create_file("file", 0);
	while (next_sample())
		MEASURE(stat("file", &status));
}

PATH(path_fstat, "fstat")
{
	int fd = create_file("file", 0);
	struct stat status;

	while (next_sample())
		MEASURE(fstat(fd, &status));
}

/* Directories, a symbolic link and "..", all in the dentry cache. */
PATH(path_lookup, "path-lookup")
{
	TRY(mkdir("a", 0755));
	TRY(mkdir("a/b", 0755));
	TRY(mkdir("a/b/c", 0755));
	TRY(symlink("b/c", "a/link"));
	create_file("a/b/file", 0);
	while (next_sample())
		MEASURE(access("a/link/../file", R_OK));
}

/* Each sample has another name, so that a collision in the dentry hash affects only one. */
static const char *generate_name(void)
{
	static char name[8] = "file-";
	static int name_count;

	name[5] = (char)('a' + name_count / 16);
	name[6] = (char)('a' + name_count++ % 16);
	return name;
}

PATH(path_create, "create")
{
	while (next_sample()) {
		const char *name = generate_name();

		close(MEASURE(open(name, O_WRONLY | O_CREAT, 0644)));
		TRY(unlink(name));
	}
}

PATH(path_unlink, "unlink")
{
	while (next_sample()) {
		const char *name = generate_name();

		TRY(mknod(name, S_IFREG | 0644, 0));
		MEASURE(unlink(name));
	}
}

PATH(path_rename, "rename")
{
	char old_name[8] = "file-__";

	create_file(old_name, 0);
	while (next_sample()) {
		const char *name = generate_name();

		MEASURE(rename(old_name, name));
		memcpy(old_name, name, sizeof(old_name));
	}
}

PATH(path_getdents, "getdents")
{
	int fd = (int)TRY(open(".", O_RDONLY));
	uint64_t entries[64];

	create_file("file", 0);
	while (next_sample()) {
		TRY(lseek(fd, 0, SEEK_SET));
		MEASURE(syscall(SYS_getdents64, fd, entries, sizeof(entries)));
	}
}

PATH(path_dup, "dup")
{
	while (next_sample())
		close(MEASURE(dup(STDIN_FILENO)));
}

PATH(path_fcntl, "fcntl")
{
	while (next_sample())
		MEASURE(fcntl(STDIN_FILENO, F_GETFL));
}

PATH(path_ioctl, "ioctl")
{
	int fd = create_file("file", 0), size;

	while (next_sample())
		MEASURE(ioctl(fd, FIONREAD, &size));
}

PATH(path_lseek, "lseek")
{
	int fd = create_file("file", IO_SIZE);

	while (next_sample())
		MEASURE(lseek(fd, 0, SEEK_END));
}

static void measure_reads(void)
{
	int fd = create_file("file", IO_SIZE);

	while (next_sample()) {
		TRY(lseek(fd, 0, SEEK_SET));
		MEASURE(read(fd, io_buffer, IO_SIZE));
	}
}

static void measure_writes(void)
{
	int fd = create_file("file", IO_SIZE);

	while (next_sample()) {
		TRY(lseek(fd, 0, SEEK_SET));
		MEASURE(write(fd, io_buffer, IO_SIZE));
	}
}

PATH(path_read, "read")
{
	measure_reads();
}

PATH(path_write, "write")
{
	measure_writes();
}

PATH(path_tmpfs_read, "tmpfs-read")
{
	enter_tmpfs();
	measure_reads();
}

PATH(path_tmpfs_write, "tmpfs-write")
{
	enter_tmpfs();
	measure_writes();
}
