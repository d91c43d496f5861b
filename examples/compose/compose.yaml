# A ping-pong between two containers. IMAGE is yours, with libfabric and its tools.
#
#   IMAGE=my-image docker compose run --rm client
#
# The image `softefa` comes from the Dockerfile in the release.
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
    # Once it listens on its port, 47592.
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
