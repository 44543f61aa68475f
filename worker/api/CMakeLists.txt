stoker_library(stoker_api
  SOURCES answer_grammar.cpp call_syntax.cpp chat.cpp choice.cpp conversation.cpp echo.cpp field.cpp grammar.cpp
          json_text.cpp parameters.cpp plan.cpp prompts.cpp request.cpp response.cpp responses_input.cpp
          responses_output.cpp schema.cpp served_model.cpp shapes.cpp stop_strings.cpp thinking.cpp tokenize.cpp
          tool_calls.cpp tool_format.cpp written_json.cpp
  PUBLIC stoker_ipc stoker_model stoker_text
  PRIVATE dep::xgrammar)
