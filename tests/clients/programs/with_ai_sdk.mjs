import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [api, way] = process.argv.slice(2);
const settings = { baseURL: `${process.env.SERVER_URL}/v1`, apiKey: process.env.SERVER_KEY };
const provider = { messages: createAnthropic(settings), chat: createOpenAI(settings).chat }[api];
const model = (provider ?? createOpenAI(settings))("default");
const weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `${city} has sleet`,
});
const messages = [];

async function ask(content) {
  messages.push({ role: "user", content });
  const result = await (way === "whole" ? generateText : streamText)({
    model,
    messages,
    tools: { weather },
    stopWhen: stepCountIs(3),
    providerOptions: api === "responses" ? { openai: { store: false } } : {},
    onError: ({ error }) => {
      console.error(error);
      process.exitCode = 1;
    },
  });
  messages.push(...(await result.response).messages);
  return result.text;
}

console.log(JSON.stringify([await ask("Weather?"), await ask("And now?")]));
