// A hub's client that follows docs/protocol.md, and checks every frame against the JSON Schema.
// Usage: node client.js TOKEN SCHEMA_FILE HOST PROVIDER
const { randomUUID } = require("node:crypto");
const { readFileSync } = require("node:fs");
const Ajv = require("ajv/dist/2020");
const zmq = require("zeromq");

const [token, schemaFile, host, provider] = process.argv.slice(2);
const ajv = new Ajv({ strict: false }).addSchema(JSON.parse(readFileSync(schemaFile)), "corral");

function checked(shape, value) {
  if (!ajv.validate(`corral#/$defs/${shape}`, value)) throw Error(`${shape}: ${ajv.errorsText()}`);
  return value;
}

function connect(invitation, { publicKey, secretKey }) {
  const socket = new zmq.Dealer({
    curveServerKey: invitation.hub_key,
    curvePublicKey: publicKey,
    curveSecretKey: secretKey,
    receiveTimeout: 1000,
    linger: 0,
  });
  socket.connect(invitation.endpoint);
  return socket;
}

async function call(socket, request, envelope = {}) {
  const id = randomUUID();
  const send = (frame) => socket.send(JSON.stringify(checked("Call", frame)));
  await send({ id, request, ...envelope });
  for (;;) {
    let reply;
    try {
      reply = checked("Reply", JSON.parse((await socket.receive())[0]));
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
      await send({ id: `${id}?`, request: { type: "ping", call: id } });
      continue;
    }
    if (reply.id === id) return reply;
    if (reply.id === `${id}?` && reply.working === false) await send({ id, request, ...envelope });
  }
}

async function main() {
  const body = Buffer.from(token.replace("corral1.", ""), "base64url");
  const invitation = checked("Token", JSON.parse(body));
  const own = zmq.curveKeyPair();
  const guest = connect(invitation, {
    publicKey: invitation.public_key,
    secretKey: invitation.secret_key,
  });
  const { member } = await call(guest, { type: "enrol", public_key: own.publicKey });
  guest.close();

  const hub = connect(invitation, own);
  const { welcome } = await call(hub, { type: "hello", protocol: 1 });
  const run = (key, prompt, wait) =>
    call(hub, { type: "run", key, prompt, provider, cwd: ".", wait }, { host });
  const first = await run("greeting", "sleep 1.5\nsay hello", true);
  const repeat = await run("greeting", "sleep 1.5\nsay hello", true);
  const conflict = await run("greeting", "say goodbye", true);

  let held = (await run("held", "escape", false)).operation;
  while (!held.agent_id) held = (await call(hub, { type: "inspect", key: "held" })).operation;
  const events = [];
  while (!events.some((event) => event.text === "ready")) {
    const after = events.at(-1)?.seq ?? 0;
    const request = { type: "read_events", agent: held.agent_id, after, follow: true };
    events.push(...(await call(hub, request)).page.events);
  }
  const { agents } = await call(hub, { type: "list_agents" });
  const canceled = await call(hub, { type: "cancel", key: "held" });
  hub.close();
  console.log(
    JSON.stringify({ member, welcome, first, repeat, conflict, events, agents, canceled }),
  );
}

main();
