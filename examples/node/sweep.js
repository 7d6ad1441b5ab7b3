// Smooths the signal (0, 8, 0) at three weights, and prints a line of JSON for each point.
//
//     npm install
//     node sweep.js [HOST:PORT] [PROTO_FOLDER]

const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");

const [address = "127.0.0.1:50051", protoFolder = path.join(__dirname, "../../proto")] =
  process.argv.slice(2);

const contract = protoLoader.loadSync("lsqfront/v1/service.proto", {
  includeDirs: [protoFolder],
  enums: String,
  defaults: true,
});
const { SolverService } = grpc.loadPackageDefinition(contract).lsqfront.v1;

const request = {
  problem: {
    terms: [
      { name: "fit", a: { identity: { size: 3 } }, b: { values: [0, 8, 0] } },
      { name: "smooth", a: { differences: { size: 3 } } },
    ],
  },
  axes: [{ term: "smooth", weights: { values: [0.1, 1, 10] } }],
};

const byName = (numbers) => Object.fromEntries(numbers.map(({ name, value }) => [name, value]));

async function main() {
  const client = new SolverService(address, grpc.credentials.createInsecure());
  try {
    for await (const { solution } of client.sweep(request)) {
      if (!solution) continue; // A progress report. An x this small needs no chunks.
      const { status, weights, costs, x } = solution;
      const point = { status, weights: byName(weights), costs: byName(costs), x: x?.values };
      console.log(JSON.stringify(point));
    }
  } finally {
    client.close();
  }
}

main().catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
