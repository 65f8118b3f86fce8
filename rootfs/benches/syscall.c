// SPDX-License-Identifier: GPL-2.0-only
/*
 * A null system call, with audit off and then on.
 * config: CONFIG_NET=y CONFIG_AUDIT=y
 */
#include <linux/audit.h>
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "guest.h"

struct message {
	struct nlmsghdr header;
	struct audit_status status;
};

static int audit_fd;

static void send_audit_request(int type, struct audit_status status)
{
	struct message request = { { sizeof(request), type, NLM_F_REQUEST, 0, 0 }, status };

	TRY(send(audit_fd, &request, sizeof(request), 0));
}

static bool is_audit_enabled(void)
{
	struct message reply;

	send_audit_request(AUDIT_GET, (struct audit_status){ 0 });
	TRY(recv(audit_fd, &reply, sizeof(reply), 0));
	CHECK(reply.header.nlmsg_type == AUDIT_GET, "the kernel refused an audit request");
	return reply.status.enabled;
}

static void call_getppid(long rounds)
{
	while (rounds--)
		syscall(SYS_getppid);
}

static void run_audited_benchmark(long unused)
{
	(void)unused;
	bench("syscall-audit", "call", 1, call_getppid);
}

TEST(bench_syscall, "syscall")
{
	pin_to_cpu(0);
	audit_fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT);
	if (audit_fd < 0 || is_audit_enabled())
		skip_test(
			"audit must start off, and be free to go on: leave audit= out of --append");
	bench("syscall", "call", 1, call_getppid);
	send_audit_request(AUDIT_SET,
			   (struct audit_status){ .mask = AUDIT_STATUS_ENABLED, .enabled = 1 });
	CHECK(is_audit_enabled(), "audit did not go on");
	/* Only a task that is created from now on gets an audit context. */
	reap_process(spawn_process(run_audited_benchmark, 0));
}
