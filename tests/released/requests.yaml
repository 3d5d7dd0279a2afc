# Request bodies that the last release served. Between them they use each of its fields.
# Each is added to a prompt or a message, and to `max_tokens: 2`. Nothing may be taken out of this file.

both routes:
  - {model: null, max_completion_tokens: 3, min_tokens: 1, n: 2, ignore_eos: true}
  - {temperature: 0.7, top_p: 0.9, top_k: 5, min_p: 0.01, seed: 7}
  - {temperature: 2, top_p: 0, top_k: -1, seed: -1}
  - {logit_bias: {"5": 2.5}, repetition_penalty: 1.1, frequency_penalty: 0.5, presence_penalty: -0.5}
  - {stop: end, stop_token_ids: [9]}
  - {stop: [one, two]}
  - {stop: ""}
  - {response_format: {type: text}}
  - {response_format: {type: json_object}}
  - response_format:
      type: json_schema
      json_schema: {name: any, description: Any object, strict: true, schema: {type: object}}
  - {structured_outputs: {json: {type: object}}}
  - {structured_outputs: {json: '{"type": "object"}'}}
  - {structured_outputs: {json_object: true}}
  - {structured_outputs: {regex: "[a-z]+"}}
  - {structured_outputs: {choice: [left, right]}}
  - {structured_outputs: {grammar: 'start: "left" | "right"'}}
  - {use_beam_search: true, best_of: 2, length_penalty: 0.5, early_stopping: true}
  - {use_beam_search: true, n: 2, early_stopping: never, beam_search_diversity_rate: 0.5, beam_width_array: [1, 2]}
  - {cache_salt: tenant, return_token_ids: true, add_special_tokens: false}
  - stream: true
    stream_options: {include_usage: true, continuous_usage_stats: true, include_obfuscation: false}
  - {user: someone, safety_identifier: someone, prompt_cache_key: key, metadata: {any: [thing]}}
  # Fields of OpenAI's and vLLM's APIs that are accepted when empty or at their default.
  - {priority: 0, top_logprobs: 0, echo: false, store: false, suffix: "", modalities: [text]}
  - {include_stop_str_in_output: false, return_tokens_as_token_ids: false}
  - {skip_special_tokens: true, spaces_between_special_tokens: true}
  - {tools: [], functions: [], bad_words: [], logits_processors: [], documents: []}
  - {tool_choice: none, function_call: none, service_tier: auto, parallel_tool_calls: true}
  - {tool_choice: auto, function_call: auto, service_tier: default, parallel_tool_calls: false}
  - {prompt_logprobs: null, truncate_prompt_tokens: null, allowed_token_ids: null, reasoning_effort: null}
  - {verbosity: null, audio: null, prediction: null, web_search_options: null, any_other_field: null}

/v1/completions:
  - {prompt: [5, 6]}
  - {prompt: [one, two]}
  - {prompt: [[5, 6], [7]]}
  - {prompt: [one, [5, 6]]}
  - {echo: true, logprobs: 20}
  - {echo: true, logprobs: 0, max_tokens: 0}
  - {logprobs: false}

/v1/chat/completions:
  - {logprobs: true, top_logprobs: 20}
  - {add_generation_prompt: false, add_special_tokens: true, chat_template_kwargs: {enable_thinking: false}}
  - messages: [{role: user, content: hi}, {role: assistant, content: well}]
    continue_final_message: true
    add_generation_prompt: false
  - messages:
      - {role: system, content: one}
      - {role: developer, content: two}
      - {role: user, name: someone, content: [{type: text, text: three}]}
      - {role: assistant, content: null, tool_calls: []}
      - {role: tool, tool_call_id: call, content: four}

/tokenize:
  - {prompt: hi}
  - {messages: [{role: user, content: hi}]}
