#!/bin/sh
# nginx under ab over loopback, with a new connection for every request.
# unit: request
# packages: nginx apache2-utils
# memory: 256
set -eu

requests=2000
if [ -n "${KXLAB_TIMED-}" ]; then
    requests=20000
else
    # Each runs until it blocks. Otherwise timer ticks would decide how the requests are batched.
    chrt --fifo --pid 1 $$
fi
url=http://127.0.0.1/

mkdir -p /tmp/nginx
echo hello >/tmp/nginx/index.html
cat >/tmp/nginx.conf <<CONF
user root;
pid /tmp/nginx.pid;
events {}
http {
    access_log off;
    server {
        listen 127.0.0.1:80;
        root /tmp/nginx;
    }
}
CONF

ip link set lo up
# It returns once the port is open.
nginx -e stderr -c /tmp/nginx.conf
trap 'kill "$(cat /tmp/nginx.pid)"' EXIT

# The first requests fault the worker's code in.
ab -q -n 200 -c 32 "$url" >/dev/null
/kxlab/init --measure "$requests" ab -q -n "$requests" -c 32 "$url" >/tmp/ab.out

# ab exits with 0 even if every answer is an error.
if ! grep -q '^Failed requests: *0$' /tmp/ab.out || grep -q '^Non-2xx' /tmp/ab.out; then
    cat /tmp/ab.out
    echo "nginx did not serve every request"
    exit 1
fi
