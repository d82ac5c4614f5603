# One prefill and one decode node behind vllm-router, on CPUs:
#   FD_TRANSFER_KEY=$(openssl rand -hex 32) docker compose -f deploy/compose.yaml up
name: fastdeploy-lite

x-node: &node
  build: { context: .., target: cpu }
  environment:
    FD_TRANSFER_KEY: ${FD_TRANSFER_KEY:?set it to a long random string}
  volumes: [models:/models]
  stop_grace_period: 5m
  restart: unless-stopped

services:
  prefill:
    <<: *node
    command: [--splitwise-role=prefill, --gpu-memory-utilization=0.2]
  decode:
    <<: *node
    command: [--splitwise-role=decode, --gpu-memory-utilization=0.4, --prefill-peers=172.30.0.0/24]
  router:
    build: { context: .., target: router }
    command: [--vllm-pd-disaggregation, --prefill, "http://prefill:8000", --decode, "http://decode:8000"]
    # The router checks no key, so it is published on loopback alone.
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      prefill: { condition: service_healthy }
      decode: { condition: service_healthy }
    restart: unless-stopped

networks:
  default:
    ipam:
      config: [{ subnet: 172.30.0.0/24 }]

volumes:
  models:
