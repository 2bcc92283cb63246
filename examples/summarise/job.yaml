# Summarises each text in a folder, and then the summaries.
global:
  variables:
    MODEL: smol

ops:
  # One line for each file, so that each file is one value of the result.
  - id: read
    type: process/run
    args:
      cmd: for file in texts/*.txt; do tr '\r\n' '  ' < "$file"; echo; done
    results:
      texts:
        regex: .+
        logType: [stdout]
    execution:
      group: summarise

  # Reading a result makes an op wait for the op that has it, so no `depends_on` is needed.
  - id: map
    type: inference/chat
    args:
      model: "%%global.variables.MODEL%%"
      for_each: "%%ops.read.results.texts%%"
      prompt: "%%item%%\n\nSummarise the text above in one sentence."
      max_tokens: 48
      temperature: 0
    execution:
      group: summarise

  - id: reduce
    type: inference/chat
    args:
      model: "%%global.variables.MODEL%%"
      prompt: "%%ops.map.results.text%%\n\nSummarise the notes above in two sentences."
      max_tokens: 96
      temperature: 0
    execution:
      group: summarise
