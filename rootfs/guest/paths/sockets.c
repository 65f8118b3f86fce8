// SPDX-License-Identifier: GPL-2.0-only
/* Unix and loopback sockets. A send on loopback includes the delivery to the receiver's queue. */
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "path.h"

#define TCP_START_UP_ROUNDS 16

static int sender, receiver;

static void connect_unix(int type)
{
	int fds[2];

	REQUIRE(socketpair(AF_UNIX, type, 0, fds));
	sender = fds[0];
	receiver = fds[1];
}

static void connect_loopback(int type)
{
	struct ifreq loopback = { .ifr_name = "lo", .ifr_flags = IFF_UP };
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	socklen_t size = sizeof(address);
	int enabled = 1;

	sender = (int)REQUIRE(socket(AF_INET, type, 0));
	receiver = (int)TRY(socket(AF_INET, type, 0));
	TRY(ioctl(sender, SIOCSIFFLAGS, &loopback));
	TRY(bind(receiver, (struct sockaddr *)&address, size));
	TRY(getsockname(receiver, (struct sockaddr *)&address, &size));
	if (type == SOCK_STREAM)
		TRY(listen(receiver, 1));
	TRY(connect(sender, (struct sockaddr *)&address, size));
	if (type == SOCK_STREAM) {
		receiver = (int)TRY(accept(receiver, NULL, NULL));
		TRY(setsockopt(sender, IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof(enabled)));
	}
}

static void measure_sends(void)
{
	while (next_sample()) {
		MEASURE(send(sender, io_buffer, IO_SIZE, 0));
		TRY(recv(receiver, io_buffer, IO_SIZE, 0));
	}
}

static void measure_receives(void)
{
	while (next_sample()) {
		TRY(send(sender, io_buffer, IO_SIZE, 0));
		MEASURE(recv(receiver, io_buffer, IO_SIZE, 0));
	}
}

PATH(path_socket, "socket")
{
	close((int)REQUIRE(socket(AF_INET, SOCK_STREAM, 0)));
	while (next_sample())
		close(MEASURE(socket(AF_INET, SOCK_STREAM, 0)));
}

PATH(path_unix_stream_send, "unix-stream-send")
{
	connect_unix(SOCK_STREAM);
	measure_sends();
}

PATH(path_unix_stream_receive, "unix-stream-receive")
{
	connect_unix(SOCK_STREAM);
	measure_receives();
}

PATH(path_unix_datagram_send, "unix-datagram-send")
{
	connect_unix(SOCK_DGRAM);
	measure_sends();
}

PATH(path_unix_datagram_receive, "unix-datagram-receive")
{
	connect_unix(SOCK_DGRAM);
	measure_receives();
}

PATH(path_udp_send, "udp-send")
{
	connect_loopback(SOCK_DGRAM);
	measure_sends();
}

PATH(path_udp_receive, "udp-receive")
{
	connect_loopback(SOCK_DGRAM);
	measure_receives();
}

/* With traffic in both directions, each segment carries the acknowledgement of the last. */
static void send_reply(void)
{
	TRY(send(receiver, io_buffer, IO_SIZE, 0));
	TRY(recv(sender, io_buffer, IO_SIZE, 0));
}

static void connect_tcp(void)
{
	connect_loopback(SOCK_STREAM);
	for (int i = 0; i < TCP_START_UP_ROUNDS; i++) {
		TRY(send(sender, io_buffer, IO_SIZE, 0));
		TRY(recv(receiver, io_buffer, IO_SIZE, 0));
		send_reply();
	}
}

PATH(path_tcp_send, "tcp-send")
{
	connect_tcp();
	while (next_sample()) {
		MEASURE(send(sender, io_buffer, IO_SIZE, 0));
		TRY(recv(receiver, io_buffer, IO_SIZE, 0));
		send_reply();
	}
}

PATH(path_tcp_receive, "tcp-receive")
{
	connect_tcp();
	while (next_sample()) {
		TRY(send(sender, io_buffer, IO_SIZE, 0));
		MEASURE(recv(receiver, io_buffer, IO_SIZE, 0));
		send_reply();
	}
}
