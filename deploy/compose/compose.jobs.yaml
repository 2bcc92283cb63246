# Lets jobs run containers on the host's engine. Whoever controls the server is then root on the host.
services:
  slotwise:
    # The server listens on the gateway of each job's network, and connects to the ports that ops publish.
    network_mode: host
    ports: !reset []
    group_add:
      - ${DOCKER_GID:?set it to the group of the engine's socket, from stat -c %g /var/run/docker.sock}
    environment:
      SLOTWISE_HOST: 127.0.0.1
      SLOTWISE_REQUIRE_AUTH: "true"
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock
      # The engine mounts a job's resources by their path, so the cache has the same path on both sides.
      - type: bind
        source: /var/cache/slotwise
        target: /var/cache/slotwise
        bind:
          create_host_path: false
