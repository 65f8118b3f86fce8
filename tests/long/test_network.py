"""A guest can connect only to its own loopback, even if its kernel has network drivers."""

import select
import socket
from dataclasses import replace

import pytest

from kxlab.cache import Cache
from kxlab.config.architecture import DATA_DIRECTORY, get_arch
from kxlab.context.host_resources import open_host_resources
from kxlab.guest import virtme
from kxlab.guest.plan import BootPlan, ExecutionMode, TestStep
from kxlab.guest.session import BUILTIN_ROOTFS, create_qemu_launch
from kxlab.guest.userland_compiler import UserlandCompiler
from kxlab.model.base import Outcome
from kxlab.model.spec import TargetSpec
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from kxlab.source.resolution import DISTRIBUTION_TARBALL

# Drivers for QEMU's default NIC, and for the one that virtme-ng would add.
NIC_OPTIONS = ("NETDEVICES", "NET_CORE", "ETHERNET", "NET_VENDOR_INTEL", "E1000", "VIRTIO_NET")

# In QEMU's user network the guest is 10.0.2.15, and 10.0.2.2 maps to the host's loopback.
PROBE_SOURCE = rb"""
#include <arpa/inet.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

static struct sockaddr_in make_address(const char *host)
{
	return (struct sockaddr_in){ AF_INET, htons(atoi(getenv("PORT"))), { inet_addr(host) } };
}

static int enable_interface(const char *name, const char *host)
{
	struct sockaddr_in address = make_address(host);
	struct ifreq request = {};
	int socket_fd = socket(AF_INET, SOCK_DGRAM, 0);

	strcpy(request.ifr_name, name);
	memcpy(&request.ifr_addr, &address, sizeof(address));
	ioctl(socket_fd, SIOCSIFADDR, &request);
	request.ifr_flags = IFF_UP;
	return !ioctl(socket_fd, SIOCSIFFLAGS, &request);
}

static int can_connect(const char *host)
{
	struct sockaddr_in address = make_address(host);

	return !connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, sizeof(address));
}

int main(void)
{
	struct sockaddr_in loopback = make_address("127.0.0.1");
	int server = socket(AF_INET, SOCK_STREAM, 0);

	enable_interface("lo", "127.0.0.1");
	if (bind(server, (void *)&loopback, sizeof(loopback)) || listen(server, 1))
		return 1;
	printf("loopback %d\n", can_connect("127.0.0.1"));
	printf("nic %d\n", enable_interface("eth0", "10.0.2.15"));
	printf("host %d\n", can_connect("10.0.2.2"));
	return 0;
}
"""


def create_launch_with_nic(parameters):
    """The positive control: adds a NIC, to show that the probe detects a network."""
    launch = create_qemu_launch(parameters)
    nic_arguments = [
        "-netdev",
        "user,id=nic,ipv6=off",
        "-device",
        "virtio-net-pci,netdev=nic,romfile=",
    ]
    return replace(launch, command=[*launch.command, *nic_arguments])


@pytest.fixture(scope="module")
def host():
    with Cache() as cache, open_host_resources(cache) as host_resources:
        yield host_resources


@pytest.fixture(scope="module")
def kernel(host):
    source = select_sources(Request(tree=str(DISTRIBUTION_TARBALL)), host)[0].sources.base
    options = [
        (DATA_DIRECTORY / "rootfs/userland.config").read_text(),
        virtme.get_kernel_options(get_arch("x86_64")),
    ]
    options += [f"CONFIG_{name}=y" for name in NIC_OPTIONS]
    configuration = host.create_build_configuration(
        TargetSpec("x86_64"), source, "\n".join(options)
    )
    kernel_build = host.builder.build_kernel(configuration, source, lambda _: None)
    assert [name for name in NIC_OPTIONS if kernel_build.config.get(name) != "y"] == []
    return kernel_build


@pytest.mark.parametrize(
    ("runner", "expected_count"), [(create_qemu_launch, 0), (create_launch_with_nic, 1)]
)
def test_a_guest_cannot_reach_a_listener_on_the_host(host, kernel, runner, expected_count):
    probe = UserlandCompiler(kernel, host.builder).compile_program("probe.c", PROBE_SOURCE)
    assert probe.ok, probe.log
    with socket.create_server(("127.0.0.1", 0)) as listener:
        plan = BootPlan(
            f"network-{runner.__name__}",
            (TestStep("probe", "/kxlab/probe"),),
            mode=ExecutionMode.EMULATE,
            trace=False,
            environment={"PORT": str(listener.getsockname()[1])},
            files={"probe": probe.files["program"]},
        )
        artifacts = host.guest_runner.run_plan(kernel, plan, BUILTIN_ROOTFS, runner=runner)
        connection_count = len(select.select([listener], [], [], 0)[0])
    output = artifacts.read_output("probe").decode()
    # A port number may be reused, and a cached boot would make no connection.
    host.cache.discard_entry(artifacts.directory)
    assert artifacts.boot.outcome is Outcome.PASS, artifacts.boot.log.text
    assert (output, connection_count) == (
        f"loopback 1\nnic {expected_count}\nhost {expected_count}\n",
        expected_count,
    )
