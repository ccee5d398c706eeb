// E2B's own JavaScript client, against `zeish serve`. Export the three variables that the server prints, then:
//   npm install && npm start
import { Sandbox } from "@e2b/code-interpreter";

const sandbox = await Sandbox.create({ timeoutMs: 900_000 });
try {
  await sandbox.files.write("sales.csv", "city,units\nOslo,3\nLima,5\n");
  console.log((await sandbox.commands.run("whoami; wc -l sales.csv")).stdout.trim());

  const table = await sandbox.runCode("import pandas as pd; sales = pd.read_csv('sales.csv'); sales");
  console.log(JSON.stringify(table.results[0].data));

  await sandbox.runCode("const units: number[] = [3, 5]", { language: "ts", timeoutMs: 300_000 });
  console.log((await sandbox.runCode("units.reduce((a, b) => a + b)", { language: "ts" })).text);

  // A pause keeps the memory, so the variables are there when it wakes.
  await sandbox.pause();
  await sandbox.connect();
  console.log((await sandbox.runCode("sales.city.max()")).text);
} finally {
  await sandbox.kill();
}
