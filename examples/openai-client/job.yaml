# Two ops wait on `ask`, so its model call goes ahead of batch calls that nothing waits on.
ops:
  - id: ask
    type: process/run
    args:
      cmd: [python3, ask.py, "What is the capital of France?"]
    results:
      answer: "(?<=^answer: ).*"
    execution:
      group: main

  # The answer is a model's output. In a shell command it stays text, whatever is in it.
  - id: shout
    type: process/run
    args:
      cmd: echo "%%ops.ask.results.answer%%" | tr a-z A-Z
    execution:
      group: main

  - id: count
    type: process/run
    args:
      cmd: echo "%%ops.ask.results.answer%%" | wc -w
    execution:
      group: main
