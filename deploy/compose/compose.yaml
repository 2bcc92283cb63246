name: slotwise

services:
  slotwise:
    image: slotwise:cuda
    pull_policy: build
    build:
      context: ../..
      target: cuda
    restart: unless-stopped
    ports:
      - 127.0.0.1:8470:8470
    environment:
      SLOTWISE_CONFIG: /etc/slotwise/slotwise.toml
      HF_TOKEN:
    volumes:
      - ./config:/etc/slotwise:ro
      - data:/var/lib/slotwise
      - cache:/var/cache/slotwise
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    # Model calls get 10 s to finish, then jobs get 10 s and runners 3 s.
    stop_grace_period: 30s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  data:
  cache:
