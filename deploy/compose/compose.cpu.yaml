# For a machine without a GPU: docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  slotwise:
    image: slotwise:cpu
    build:
      target: cpu
    deploy: !reset {}
