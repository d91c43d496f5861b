# This file runs fi_pingpong between two containers, with softefa's hub in a third.
# Set IMAGE to any image that has libfabric and its tools, and run the client, which starts the other two:
#
#   IMAGE=my-image docker compose run --rm client
#
# Build the hub's image, `softefa`, from the Dockerfile that comes with softefa's release.
# Each container chooses its node by mounting node0.preload or node1.preload, which names that node's shim.
x-node: &node
  image: ${IMAGE:?set IMAGE to an image with libfabric}
  user: "1234:1234"
  read_only: true
  cap_drop: [ALL]

services:
  hub:
    image: ${HUB_IMAGE:-softefa}
    command: serve --nodes 2
    network_mode: none
    read_only: true
    cap_drop: [ALL]
    volumes: ["fabric:/softefa"]

  server:
    <<: *node
    command: fi_pingpong -p efa -e rdm -c
    volumes: ["fabric:/softefa:ro", "./node0.preload:/etc/ld.so.preload:ro"]
    depends_on: { hub: { condition: service_healthy } }
    # The server is ready once it listens on TCP port 47592, which is B9E8 in hexadecimal.
    healthcheck: { test: "grep -q :B9E8 /proc/net/tcp", interval: 1s, retries: 60 }

  client:
    <<: *node
    command: fi_pingpong -p efa -e rdm -c server
    volumes: ["fabric:/softefa:ro", "./node1.preload:/etc/ld.so.preload:ro"]
    depends_on: { server: { condition: service_healthy } }

networks:
  default: { internal: true }

volumes:
  fabric:
