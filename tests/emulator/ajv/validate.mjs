// Reads [{ schema, instances }] from stdin. Writes, for each case, null if Ajv rejects the schema, and
// otherwise one boolean for each instance.
import { json } from "node:stream/consumers";
import Draft4 from "ajv-draft-04";
import Draft2019 from "ajv/dist/2019.js";
import Draft2020 from "ajv/dist/2020.js";
import Draft7 from "ajv";
import { RE2JS } from "re2js";

function compilePattern(pattern) {
  const expression = RE2JS.compile(pattern);
  // Ajv caches compiled patterns by toString().
  return { test: (text) => expression.matcher(text).find(), toString: () => pattern };
}

// Sai's options are not documented. These are the ones that the emulator assumes.
const OPTIONS = {
  strict: false,
  validateFormats: false,
  multipleOfPrecision: 9,
  ownProperties: true,
  code: { regExp: compilePattern },
};
const [draft4, draft7, draft2019, draft2020] = [Draft4, Draft7, Draft2019, Draft2020].map(
  (Dialect) => new Dialect(OPTIONS),
);

function selectDialect(schema) {
  if ("$schema" in schema) {
    const uri = schema.$schema.replace(/#$/, "");
    return [draft2020, draft2019, draft7, draft4].find((ajv) => ajv.defaultMeta() === uri);
  }
  return [draft2020, draft2019].find((ajv) => ajv.validateSchema(schema)) ?? draft7;
}

function compileSchema(schema) {
  const ajv = selectDialect(schema);
  try {
    return ajv.compile(schema);
  } catch {
    return null;
  } finally {
    // Cases reuse $id values.
    ajv.removeSchema();
  }
}

const verdicts = (await json(process.stdin)).map(({ schema, instances }) => {
  const validate = compileSchema(schema);
  return validate && instances.map((instance) => validate(instance));
});
console.log(JSON.stringify(verdicts));
