stoker_library(stoker_text
  SOURCES added_tokens.cpp bpe.cpp chat_template.cpp decoder.cpp detokenizer.cpp normalizer.cpp
          pre_tokenizer.cpp regex.cpp tokenizer.cpp tokenizer_config.cpp tokenizer_file.cpp tokenizer_parts.cpp utf8.cpp
          vocabulary.cpp
          jinja/budget.cpp jinja/builtins.cpp jinja/expression_parser.cpp jinja/filters.cpp jinja/format.cpp
          jinja/from_json.cpp jinja/interpreter.cpp
          jinja/lexer.cpp jinja/methods.cpp jinja/operators.cpp jinja/parser.cpp jinja/print.cpp jinja/strings.cpp
          jinja/value.cpp
  PUBLIC stoker_base
  PRIVATE dep::pcre2 dep::rapidjson dep::utf8proc)
