// SPDX-License-Identifier: GPL-2.0-only
/* System call entry and exit. */
#include <linux/audit.h>
#include <linux/netlink.h>
#include <sys/socket.h>

#include "path.h"

static void call_getppid(long unused)
{
	(void)unused;
	while (next_sample())
		MEASURE(syscall(SYS_getppid));
}

static void set_audit_enabled(int fd, bool enabled)
{
	struct {
		struct nlmsghdr header;
		struct audit_status status;
	} request = {
		{ sizeof(request), AUDIT_SET, NLM_F_REQUEST | NLM_F_ACK, 0, 0 },
		{ .mask = AUDIT_STATUS_ENABLED, .enabled = enabled },
	};
	struct {
		struct nlmsghdr header;
		struct nlmsgerr result;
	} reply;

	TRY(send(fd, &request, sizeof(request), 0));
	TRY(recv(fd, &reply, sizeof(reply), 0));
	if (reply.result.error)
		skip_test("the kernel does not let audit be switched on");
}

PATH(path_syscall_entry, "syscall-entry")
{
	call_getppid(0);
}

/* Every task that is created after this path has an audit context, so it runs last. */
PATH(path_syscall_audit, "syscall-audit")
{
	set_audit_enabled((int)REQUIRE(socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT)), true);
	reap_process(spawn_process(call_getppid, 0));
}
