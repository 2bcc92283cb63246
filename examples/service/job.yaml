# Serves this folder, fetches a file from it once the server is healthy, and then stops the server.
ops:
  - id: web
    type: process/run
    args:
      cmd: [python3, -m, http.server, --bind, 127.0.0.1, 8123]
      expose:
        port: 8123
        health_checks:
          - {type: http, path: /, method: GET, expected_status: 200, continuous: true}
      restart_policy: {policy: on-failure, restart_tries: 3}
    execution:
      group: demo
      stop_after_dependents: true

  - id: client
    type: process/run
    args:
      cmd: [python3, fetch.py, "http://%%ops.web.endpoint.8123%%/greeting.txt"]
    results:
      greeting: "(?<=received: ).*"
    execution:
      group: demo
      depends_on: [web]
      timeout: 30
