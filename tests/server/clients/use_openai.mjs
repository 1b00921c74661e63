import OpenAI from "openai";
import { zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const client = new OpenAI();
const model = "gpt-6.2-sol";
const greeting = await client.responses.create({ model, instructions: "Be brief.", input: "Say hello." });

const cities = [];
function getWeather({ city }) {
  cities.push(city);
  return `It is 23 degrees and sunny in ${city}.`;
}
const tool = {
  name: "get_weather",
  description: "Get the weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};
const question = { role: "user", content: "What is the weather in Paris?" };

let weather;
if (process.argv[2] === "chat") {
  const tools = [{ type: "function", function: { ...tool, function: getWeather, parse: JSON.parse } }];
  weather = await client.chat.completions.runTools({ model, messages: [question], tools, stream: true }).finalContent();
} else {
  const tools = [{ type: "function", ...tool }];
  const { output } = await client.responses.stream({ model, input: [question], tools }).finalResponse();
  const results = output
    .filter((item) => item.type === "function_call")
    .map((call) => ({ type: "function_call_output", call_id: call.call_id, output: getWeather(JSON.parse(call.arguments)) }));
  weather = (await client.responses.create({ model, input: [question, ...output, ...results], tools })).output_text;
}

const person = await client.responses.parse({
  model,
  input: "Ada is 36 years old. Give her name and age.",
  text: { format: zodTextFormat(z.object({ name: z.string(), age: z.int() }), "person") },
});
console.log(JSON.stringify({ greeting: greeting.output_text, cities, weather, person: person.output_parsed }));
